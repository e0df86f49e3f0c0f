"""The pool head: transductive EM over PCA-whitened features, with label propagation and an out-of-sample extension."""
