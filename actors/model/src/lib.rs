//! Clocks, version vectors, records and merge rules of Grainery's trees.
