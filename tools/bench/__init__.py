"""Times MoE layers beside their peers and the ceilings of the machine."""
