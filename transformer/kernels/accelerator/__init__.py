"""Implementations for GPUs and TPUs, where moving activations through memory takes longer than the arithmetic."""
