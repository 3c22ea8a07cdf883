//! A call's way from a typed reference to a turn, and its reply's way back.

mod deferred;
mod encoded;
mod filter;
mod job;
mod lineage;
mod reference;

pub use deferred::{Deferred, Promise, Reply};
pub use encoded::Handler;
pub(crate) use encoded::{
    Encoded, EncodedResult, ReplyTo, decode, decode_result, encode, encode_result,
};
pub use filter::{Call, Filter, Next};
pub(crate) use job::{Body, Job, Role, Typed};
pub use lineage::RequestContext;
pub(crate) use lineage::{Frame, Lineage, WireLineage};
pub use reference::GrainRef;
pub(crate) use reference::call_encoded;
