//! Errors as gRPC statuses, and back.

use std::{error::Error, io, iter};

use grainery_replication::{ReplicationError, wire};
use grainery_tree::TreeError;
use http::Uri;
use tonic::{Code, ConnectError, Status, metadata::BinaryMetadataValue};

use super::http2::is_plaintext;

type Cause = dyn Error + 'static;

/// Carries a [`ReplicationError`] whole, since the caller acts on its variant.
const ERROR_HEADER: &str = "x-lattice-replication-error-bin";

/// An error may quote its caller's input, and a status must fit in HTTP/2's header limit.
const MAX_MESSAGE_CHARS: usize = 1000;

pub(super) fn of_tree(error: TreeError) -> Status {
    let code = match error {
        TreeError::Invalid(_) | TreeError::TooLarge { .. } => Code::InvalidArgument,
        TreeError::WrongMode { .. } => Code::FailedPrecondition,
        TreeError::Overflow => Code::OutOfRange,
        TreeError::Saturated => Code::ResourceExhausted,
        TreeError::Bootstrapping | TreeError::Busy | TreeError::Unavailable(_) => Code::Unavailable,
        TreeError::Aborted | TreeError::SnapshotExpired | TreeError::ExportGone => Code::Aborted,
        TreeError::Format(_) | TreeError::Incomplete | TreeError::OutOfOrder => Code::DataLoss,
        TreeError::MaybeWritten(_) => Code::Unknown,
        _ => Code::Internal,
    };
    Status::new(code, shortened(&error))
}

pub(super) fn of_replication(error: ReplicationError) -> Status {
    let code = match error {
        ReplicationError::Invalid(_) | ReplicationError::Malformed(_) => Code::InvalidArgument,
        ReplicationError::NotEnrolled { .. } => Code::PermissionDenied,
        ReplicationError::Timeout => Code::DeadlineExceeded,
        ReplicationError::Cancelled => Code::Cancelled,
        ReplicationError::ExportGone => Code::Aborted,
        ReplicationError::Other(_) => Code::Internal,
        _ if error.is_transient() => Code::Unavailable,
        _ => Code::FailedPrecondition,
    };
    let mut status = Status::new(code, shortened(&error));
    let whole = wire::encode(&error);
    if whole.len() <= 2 * MAX_MESSAGE_CHARS {
        status.metadata_mut().insert_bin(ERROR_HEADER, BinaryMetadataValue::from_bytes(&whole));
    }
    status
}

/// What a failed call to a peer means.
pub(super) fn to_replication(status: Status, address: &Uri) -> ReplicationError {
    let whole = status.metadata().get_bin(ERROR_HEADER).and_then(|value| value.to_bytes().ok());
    if let Some(error) = whole.and_then(|bytes| wire::decode(&bytes).ok()) {
        return error;
    } else if let Some(cause) = status.source() {
        return ReplicationError::Unavailable(format!(
            "{address}: {}",
            why_unreachable(cause, address)
        ));
    }
    let message = status.message().to_owned();
    match status.code() {
        Code::Unauthenticated => ReplicationError::Unauthenticated(message),
        Code::InvalidArgument => ReplicationError::Invalid(message),
        Code::DeadlineExceeded => ReplicationError::Timeout,
        // A caller cancels by dropping its call, so this `Cancelled` is the connection's doing.
        Code::Unavailable | Code::Aborted | Code::Cancelled => {
            ReplicationError::Unavailable(message)
        }
        code => ReplicationError::Other(format!("{code}: {message}")),
    }
}

/// The root of a transport's error. The layers above it say only that there was one.
pub(super) fn root_cause(error: &Cause) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

/// Whether the error came before anything was sent.
pub(super) fn never_connected(error: &Cause) -> bool {
    causes(error).any(<dyn Error>::is::<ConnectError>)
}

/// The root cause, with advice if it is what the wrong scheme in an address leads to.
pub(super) fn why_unreachable(error: &Cause, address: &Uri) -> String {
    let is_not_tls = |cause: &Cause| {
        let inner = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        matches!(inner.and_then(|it| it.downcast_ref()), Some(rustls::Error::InvalidMessage(_)))
    };
    let root = root_cause(error);
    if causes(error).any(is_not_tls) {
        "it does not answer in TLS; if it runs in plaintext, use http://".into()
    } else if is_plaintext(address) && !never_connected(error) {
        format!("{root}; if it has TLS, use https://")
    } else {
        root
    }
}

fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    iter::successors(Some(error), |&cause| cause.source())
}

fn shortened(error: &dyn Error) -> String {
    error.to_string().chars().take(MAX_MESSAGE_CHARS).collect()
}
