"""The forms for GPUs and TPUs. There, moving activations takes longer than the arithmetic."""
