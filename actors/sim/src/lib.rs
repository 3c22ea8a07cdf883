//! Grainery's test cluster, which replays any failure from a seed.
