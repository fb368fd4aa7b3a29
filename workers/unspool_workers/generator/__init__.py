"""The generator: claim, plan, engine, decode, publish. Start reading at worker.py."""
