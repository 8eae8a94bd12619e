"""All contact with Inductor. `docs/architecture.md` follows a norm through these modules."""
