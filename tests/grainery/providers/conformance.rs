use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use grainery::{
    sim::conformance,
    storage::{Batch, Memory, Row, Storage, StorageError},
};
use tokio::task::yield_now;

use super::support::{get, put};

#[tokio::test(flavor = "multi_thread")]
async fn memory_conforms() {
    conformance::storage(Arc::new(Memory::default())).await.unwrap();
    conformance::reminders(Arc::new(Memory::default())).await.unwrap();
}

#[tokio::test]
async fn a_fork_of_memory_is_independent_and_a_clone_is_not() {
    let memory = Memory::default();
    put(&memory, "key", "before").await.unwrap();
    let (clone, fork) = (memory.clone(), memory.fork());
    put(&memory, "key", "after").await.unwrap();
    assert_eq!(get(&clone, "key").await.unwrap().unwrap(), "after");
    assert_eq!(get(&fork, "key").await.unwrap().unwrap(), "before");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    EmptyMeansDeleted,
    FirstWriteWins,
    IgnoresAbsenceChecks,
    ScanIncludesItsEnd,
    CapsScans,
    TruncatesValues,
    ChecksThenWrites,
    ChecksUnwrittenRowsEarly,
    DeletesThenInserts,
    WritesRowByRow,
    IgnoresDeletes,
    KeepsOldValues,
}

struct Flawed(Memory, Flaw);

#[async_trait]
impl Storage for Flawed {
    async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        let row = self.0.read(key).await?;
        Ok(row.filter(|row| self.1 != Flaw::EmptyMeansDeleted || !row.value.is_empty()))
    }

    async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        match self.1 {
            Flaw::ScanIncludesItsEnd => self.0.scan(from, &[to, &[0]].concat(), limit).await,
            Flaw::CapsScans => self.0.scan(from, to, limit.min(1000)).await,
            _ => self.0.scan(from, to, limit).await,
        }
    }

    async fn commit(&self, mut batch: Batch) -> Result<(), StorageError> {
        batch.validate()?;
        let mut early = Batch::new(batch.etag);
        match self.1 {
            Flaw::FirstWriteWins => batch.writes.reverse(),
            Flaw::IgnoresAbsenceChecks => batch.checks.retain(|(_, etag)| etag.is_some()),
            Flaw::TruncatesValues => {
                let values = batch.writes.iter_mut().filter_map(|(_, value)| value.as_mut());
                values.for_each(|value| value.truncate(65_535));
            }
            Flaw::ChecksThenWrites => early.checks = batch.checks.split_off(0),
            Flaw::ChecksUnwrittenRowsEarly => {
                let unwritten =
                    |key: &Bytes| batch.writes.iter().all(|(written, _)| written != key);
                early.checks = batch.checks.extract_if(.., |(key, _)| unwritten(key)).collect();
            }
            Flaw::DeletesThenInserts if batch.checks.is_empty() => {
                early.writes = batch.writes.iter().map(|(key, _)| (key.clone(), None)).collect();
            }
            Flaw::WritesRowByRow => {
                early.checks = batch.checks.split_off(0);
                early.writes = batch.writes.drain(..batch.writes.len().min(1)).collect();
            }
            Flaw::IgnoresDeletes => batch.writes.retain(|(_, value)| value.is_some()),
            Flaw::KeepsOldValues if batch.checks.is_empty() => {
                for (key, value) in batch.writes.iter_mut().filter(|(_, value)| value.is_some()) {
                    *value = self.0.read(key).await?.map(|row| row.value).or(value.take());
                }
            }
            _ => {}
        }
        self.0.commit(early).await?;
        yield_now().await;
        self.0.commit(batch).await
    }
}

#[tokio::test]
async fn the_suite_names_the_rule_that_a_flawed_provider_breaks() {
    for (flaw, rule) in [
        (Flaw::EmptyMeansDeleted, "rows_read_back_as_written"),
        (Flaw::FirstWriteWins, "the_last_write_of_a_key_wins"),
        (Flaw::IgnoresAbsenceChecks, "checks_guard_the_whole_batch"),
        (Flaw::ScanIncludesItsEnd, "scans_are_ordered_and_bounded"),
        (Flaw::CapsScans, "scans_are_ordered_and_bounded"),
        (Flaw::TruncatesValues, "values_of_every_size_fit"),
        (Flaw::ChecksThenWrites, "one_racing_creator_wins"),
        (Flaw::ChecksUnwrittenRowsEarly, "checks_on_unwritten_rows_hold"),
        (Flaw::DeletesThenInserts, "reads_are_whole_and_fresh"),
        (Flaw::WritesRowByRow, "abandoned_commits_are_atomic"),
    ] {
        let verdict = conformance::storage(Arc::new(Flawed(Memory::default(), flaw))).await;
        assert_eq!(verdict.map_err(|violation| violation.rule), Err(rule), "{flaw:?}");
    }
}

#[tokio::test]
async fn a_provider_that_forgets_fails_reopening() {
    let verdict = conformance::reopening(async || Memory::default()).await;
    assert_eq!(verdict.unwrap_err().rule, "commits_outlive_the_provider");
}

#[tokio::test(start_paused = true)]
async fn the_reminder_suite_names_the_rule_that_a_flawed_provider_breaks() {
    for (flaw, rule) in [
        (Flaw::IgnoresDeletes, "reminders_belong_to_one_grain"),
        (Flaw::CapsScans, "every_reminder_outlives_a_crash"),
        (Flaw::KeepsOldValues, "only_the_latest_schedule_holds"),
    ] {
        let verdict = conformance::reminders(Arc::new(Flawed(Memory::default(), flaw))).await;
        assert_eq!(verdict.map_err(|violation| violation.rule), Err(rule), "{flaw:?}");
    }
}
