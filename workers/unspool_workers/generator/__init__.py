"""The generation worker: claim, render, decode, publish."""
