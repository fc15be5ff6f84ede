"""MLC's model folders: TVM's tensor cache, holding quantised weights under MLC's names."""
