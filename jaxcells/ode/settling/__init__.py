"""How `steady_state` follows a flow until it settles, and differentiates where it ends."""
