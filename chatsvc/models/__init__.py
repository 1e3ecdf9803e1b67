"""Models: their back ends, tokenizers and chat formats. A prompt goes in, and a stream of text comes out."""
