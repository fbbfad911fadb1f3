"""An encoder and its decoders, which serve one request together. Begin with `build`."""
