"""The encoder-decoder of "Attention Is All You Need". Begin at network.py, which is the paper's figure 1.

    §3.1    the two stacks                          encoder.py, decoder.py
            LayerNorm(x + Sublayer(x))              residual.py
    §3.2.1  softmax(QKᵀ / √d) V, equation 1         attention.py: dot_product_attention
    §3.2.2  Concat(head₁, …, headₕ) Wᴼ              attention.py: MultiHeadAttention
    §3.2.3  what each position may attend to        masks.py
    §3.3    max(0, xW₁ + b₁) W₂ + b₂, equation 2    feed_forward.py
    §3.4    embeddings, and the output layer        embedding.py; the softmax is left to the loss or the search
    §3.5    PE(pos, 2i) and PE(pos, 2i + 1)         positions.py: sinusoids
    §5.4    dropout                                 dropout.py; used in residual.py and on each stack's input

config.py has the sizes, and the switches that turn the paper's model into T5, BART or a newer design. The learning
rate (equation 3) and label smoothing are part of training: see optimizer.py and loss.py in training/.

`self.sow` names a value for `transformer.trace`, and does nothing otherwise. Flax creates a module's parameters
only if it is called, so the modules that the paper's model doesn't use add none.
"""
