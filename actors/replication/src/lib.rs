//! Replication of Grainery's trees between sites.
