"""In multi-head latent attention (MLA), all heads share one short vector for each token."""
