"""From Relax to a flat list of kernel calls over one planned workspace."""
