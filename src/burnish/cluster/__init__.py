"""Explorers, a buffer and a trainer that run side by side. This is the only package that imports Ray."""
