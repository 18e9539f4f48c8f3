"""The helpers with which importers, passes and the public builders read and emit Relax."""
