"""Steps that improve a plan and its weights."""
