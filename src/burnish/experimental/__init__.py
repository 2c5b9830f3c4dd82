"""The paths under which TRL keeps some trainers. They are as stable here as any other."""
