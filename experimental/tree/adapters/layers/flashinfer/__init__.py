"""Trees run beside FlashInfer."""
