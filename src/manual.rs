//! Makes each Rust block in the manual a doctest.

macro_rules! pages {
    ($($page:ident),*) => {$(
        #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/flow-control.md")]
mod flow_control {}

pages!(cluster, grains, grpc, replication, storage, testing, trees);
