"""From a public function to autograd and to `torch.library`."""
