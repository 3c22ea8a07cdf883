//! Sizes that a tree refuses to exceed. They are the same everywhere, so whatever one site accepts
//! can be replicated to any other.

use grainery_model::{Action, Mode, Op};

use crate::{Result, TreeError};

/// The longest name of a tree.
pub const MAX_NAME_BYTES: usize = 200;

/// The longest key, and the longest member of a set.
pub const MAX_KEY_BYTES: usize = 4096;

/// The largest value.
pub const MAX_VALUE_BYTES: usize = 4 << 20;

/// The most writes in one transaction, and the most keys in one multi-key read.
pub const MAX_TRANSACTION_OPS: usize = 100_000;

/// The most bytes of keys and values in one transaction.
pub const MAX_TRANSACTION_BYTES: usize = 32 << 20;

/// The most bytes of keys and values in one batch of writes.
pub const MAX_BATCH_BYTES: usize = 256 << 20;

/// No batch of records or chunk of an export is larger.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// The most bytes that a tree's open transactions may have prepared between them.
pub const MAX_PREPARED_BYTES: usize = 4 * MAX_TRANSACTION_BYTES;

/// The most ranges in one export, or one request for digests.
pub const MAX_RANGES: usize = 1 << 16;

/// How much a batch or chunk may be asked to hold. It can run over by one record or page.
pub(crate) const MAX_REQUESTED_BYTES: usize = MAX_MESSAGE_BYTES / 4;

pub(crate) fn within(what: &str, size: usize, limit: usize) -> Result<()> {
    match size <= limit {
        true => Ok(()),
        false => {
            Err(TreeError::TooLarge { what: what.into(), size: size as u64, limit: limit as u64 })
        }
    }
}

/// A member's stored key holds its set's, in which a zero takes two bytes.
pub(crate) fn check_stored_key(mode: Mode, key: &[u8]) -> Result<()> {
    let longest = if mode == Mode::OrSet { 3 * MAX_KEY_BYTES + 2 } else { MAX_KEY_BYTES };
    within("a key's size in bytes", key.len(), longest)
}

pub(crate) fn check_op(mode: Mode, op: &Op<&[u8]>) -> Result<()> {
    check_stored_key(mode, op.key)?;
    match op.action {
        Action::Put(value) => within("a value's size in bytes", value.len(), MAX_VALUE_BYTES),
        _ => Ok(()),
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    within("a tree's name in bytes", name.len(), MAX_NAME_BYTES)?;
    if name.trim().is_empty() || name.contains(char::is_control) {
        let rule = "it must not be blank or hold control characters";
        return Err(TreeError::Invalid(format!("{name:?} cannot name a tree: {rule}")));
    }
    Ok(())
}
