//! Sorted, durable trees made of Grainery grains.
