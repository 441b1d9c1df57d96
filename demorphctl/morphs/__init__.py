"""Image synthesis without torch: warps, morphs, composite faces, and simulated captures and occlusions."""
