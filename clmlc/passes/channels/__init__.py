"""Stores channels in the order that suits their readers, by reordering the weights around them."""
