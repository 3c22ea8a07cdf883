//! Reading a store back, whether it was closed or cut off, and checking that nothing is missing.

use std::fs::File;

use super::{
    Result,
    directory::{Directory, SALVAGE_FILE},
    from_io,
    index::Index,
    journal::{Changes, Journal, Mark},
    space::Space,
    table::Table,
};
use crate::storage::{MAX_KEY_BYTES, StorageError};

pub(super) fn recover(directory: &Directory) -> Result<(Table, Journal, Space)> {
    let index = Index::open(directory)?;
    if directory.is_new {
        create(directory, &index)?;
    }
    let mark = index.mark()?.ok_or(StorageError::Corrupt("its index has lost its mark".into()))?;
    if let Some(file) = [directory.journal(), directory.values()].iter().find(|it| !it.exists()) {
        return Err(StorageError::Corrupt(format!("{} is missing", file.display())));
    }
    let (mut journal, replay) = Journal::open(&directory.journal(), mark)?;
    let values = File::open(directory.values()).map_err(from_io)?;
    let mut table = Table { index: Ok(index), recent: replay.changes, values };

    let (is_salvage, mut digest) = (directory.is_to_be_salvaged(), 0_u64);
    let (mut used, mut overwritten) = (Vec::new(), Vec::new());
    for entry in table.heads(&[], &[u8::MAX; MAX_KEY_BYTES + 1])? {
        let (key, head) = entry?;
        // In an older state, a row's blocks may since have gone to another.
        if is_salvage && matches!(table.read(&key), Err(StorageError::Corrupt(_))) {
            tracing::warn!(row = %key.escape_ascii(), "a row could not be salvaged");
            overwritten.push((key, None));
            continue;
        }
        digest = digest.wrapping_add(head.digest(&key));
        used.extend(head.extent().map(|extent| extent.blocks()));
    }
    table.recent.extend(overwritten);
    // sled takes damage in its log for the torn end that a crash leaves, and opens an older state.
    if (replay.has_a_gap || digest != journal.mark.digest) && !is_salvage {
        return Err(StorageError::Corrupt(format!(
            "it has lost rows; an empty file named `{SALVAGE_FILE}` there would open the rest"
        )));
    }
    journal.mark.digest = digest;
    Ok((table, journal, Space::around(used)))
}

#[expect(clippy::disallowed_methods, reason = "sled is never part of a seeded run")]
fn create(directory: &Directory, index: &Index) -> Result<()> {
    index.advance(&Changes::new(), Mark { salt: rand::random(), groups: 0, digest: 0 })?;
    directory.complete().map_err(from_io)
}
