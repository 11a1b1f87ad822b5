"""Keeps the devices busy with the sentences of all callers. Token ids in, token ids out.

A *slot* is a device's place for one sentence, and has a *row* for each beam. A *page* holds the cached keys and
values of 16 positions of one sentence. A *pool* is the slots and pages of all the devices. A *round* is one call
of the compiled search, between two chances for the host to hand out slots and pages.
"""
