//! The runtime's own rows: a format version byte, then MessagePack with field names.

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::StorageError;

const VERSION: u8 = 1;

pub(crate) fn encode(value: &impl Serialize) -> Result<Bytes, StorageError> {
    let mut bytes = vec![VERSION];
    rmp_serde::encode::write_named(&mut bytes, value).map_err(StorageError::unavailable)?;
    Ok(bytes.into())
}

/// `what` names the row in an error.
pub(crate) fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, StorageError> {
    let corrupt = |cause: &dyn std::fmt::Display| StorageError::Corrupt(format!("{what}: {cause}"));
    match bytes.split_first() {
        Some((&VERSION, body)) => rmp_serde::from_slice(body).map_err(|error| corrupt(&error)),
        Some((&found, _)) if found > VERSION => Err(StorageError::NewerFormat {
            what: what.into(),
            found: found.into(),
            known: VERSION.into(),
        }),
        _ => Err(corrupt(&"it has no format version")),
    }
}
