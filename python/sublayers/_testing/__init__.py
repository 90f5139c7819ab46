"""The OpInfos and the checks that use them. They are installed, since `sublayers check` runs them."""
