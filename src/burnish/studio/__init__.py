"""The page of `burnish studio`. Only `server` and `pages` import NiceGUI."""
