"""Trees on multi-head latent attention (MLA), where all heads share one short vector a token."""
