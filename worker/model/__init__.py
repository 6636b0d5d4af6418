"""The model in torch: layers, weights and sampling."""
