"""Times images and single kernels, beside the floor and hand-written rivals."""
