//! The messages and stubs generated from `proto/`, whose files document them.

#![allow(missing_docs, clippy::all)]

pub use self::grainery::v1::*;
pub(super) use self::orleans::lattice::replication as lattice;

pub(super) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

mod grainery {
    pub mod v1 {
        tonic::include_proto!("grainery.v1");
    }
}

mod orleans {
    pub mod lattice {
        pub mod replication {
            tonic::include_proto!("orleans.lattice.replication");
        }
    }
}
