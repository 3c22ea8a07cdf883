//! The derive and attribute macros of Grainery.
