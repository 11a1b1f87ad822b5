"""The forms with which GPUs and TPUs train. There, moving activations takes longer than the arithmetic."""
