"""Continuous batching over a paged KV cache, as in vLLM. The engine takes token ids and returns token ids.

- A *slot* is a place for one sentence in a device's running batch. It has one *row* for each beam. The number of slots
  is vLLM's `max_num_seqs`, but it is compiled in, so an idle slot is padding.
- A *page* is vLLM's block: the keys and values of 16 positions of one sentence, for all its beams. Source pages serve
  cross-attention, and target pages serve the decoder's self-attention.
- A *round* is one call of the compiled search. As in multi-step scheduling, it decodes several tokens for each slot,
  and the host assigns slots and pages only between rounds.
"""
