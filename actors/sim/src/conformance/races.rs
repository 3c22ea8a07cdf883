//! Rules for callers that overlap.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use bytes::Bytes;
use futures::FutureExt;
use grainery_runtime::storage::{ETag, Row};
use tokio::task::{JoinSet, yield_now};

use super::{
    Verdict, require,
    rows::{Rows, noise, won},
};

const RACERS: u64 = 8;
const ROUNDS: u64 = 24;

async fn race<T, F>(rows: &Rows, racers: u64, run: impl Fn(Rows, u64) -> F) -> Verdict<Vec<T>>
where
    T: Send + 'static,
    F: Future<Output = Verdict<T>> + Send + 'static,
{
    let tasks: JoinSet<_> = (0..racers).map(|racer| run(rows.clone(), racer)).collect();
    tasks.join_all().await.into_iter().collect()
}

pub(super) async fn one_racing_creator_wins(rows: Rows) -> Verdict {
    for round in 0..ROUNDS {
        let key = rows.key(round.to_be_bytes());
        let create = |rows: Rows, racer| {
            let key = key.clone();
            async move {
                let result =
                    rows.commit(racer, |batch| batch.check(key.clone(), None).put(key, "v"));
                Ok(won(result.await)?.then_some(ETag(racer)))
            }
        };
        let winners: Vec<_> = race(&rows, RACERS, create).await?.into_iter().flatten().collect();
        let stored = rows.storage.read(&key).await?.map(|row| row.etag);
        let seen = format!("{winners:?} each created a row whose tag is now {stored:?}");
        require(stored.is_some_and(|stored| winners == [stored]), seen)?;
    }
    Ok(())
}

pub(super) async fn no_update_is_lost(rows: Rows) -> Verdict {
    let length = |row: &Option<Row>| row.as_ref().map_or(0, |row| row.value.len());
    let lengthen = |rows: Rows, racer| async move {
        let mut added = 0;
        for round in 0..ROUNDS {
            let row = rows.read("tally").await?;
            let result = rows.commit(racer * ROUNDS + round, |batch| {
                batch.put(rows.key("tally"), vec![0; length(&row) + 1]);
                batch.check(rows.key("tally"), row.map(|row| row.etag))
            });
            added += usize::from(won(result.await)?);
        }
        Ok(added)
    };
    let added: usize = race(&rows, RACERS, lengthen).await?.into_iter().sum();
    let stored = length(&rows.read("tally").await?);
    require(added > 0 && stored == added, format_args!("{added} increments came to {stored}"))
}

/// Each of two batches writes a row provided that the other's is absent. This is how a fence works.
pub(super) async fn checks_on_unwritten_rows_hold(rows: Rows) -> Verdict {
    for round in 0..4 * ROUNDS {
        let claim = |rows: Rows, racer: u64| async move {
            let [mine, other] = [racer, 1 - racer].map(|who| rows.key(format!("{round}/{who}")));
            won(rows.commit(racer, |batch| batch.check(other, None).put(mine, "v")).await)
        };
        let outcomes = race(&rows, 2, claim).await?;
        require(outcomes[0] != outcomes[1], "two batches that exclude each other fared alike")?;
    }
    Ok(())
}

pub(super) async fn reads_are_whole_and_fresh(rows: Rows) -> Verdict {
    let value = |version: u64| noise(version, [200_000, 150_000, 100][version as usize % 3]);
    let acknowledged = Arc::new(AtomicU64::new(0));
    rows.commit(0, |batch| batch.put(rows.key("row"), value(0))).await?;
    let take_part = |rows: Rows, racer: u64| {
        let acknowledged = acknowledged.clone();
        async move {
            let mut seen = 0;
            while seen < 2 * ROUNDS {
                // Unevenly, or on one thread the readers could keep in step with the writer.
                for _ in 0..=seen % (racer + 2) {
                    yield_now().await;
                }
                let least = seen.max(acknowledged.load(SeqCst));
                let row = match racer {
                    0 => {
                        seen += 1;
                        rows.commit(seen, |batch| batch.put(rows.key("row"), value(seen))).await?;
                        acknowledged.store(seen, SeqCst);
                        continue;
                    }
                    1 => rows.read("row").await?,
                    _ => {
                        let mut found = rows.storage.scan(&rows.key(""), &rows.key("z"), 9).await?;
                        found.pop().map(|(_, row)| row)
                    }
                };
                seen = row.as_ref().map_or(0, |row| row.etag.0);
                let whole = row.is_some_and(|row| row.value == value(seen));
                require(whole, "a row was missing or torn while it was being replaced")?;
                require(seen >= least, format_args!("version {seen} was read after {least}"))?;
            }
            Verdict::Ok(())
        }
    };
    let mut tasks: JoinSet<_> = (0..3).map(|racer| take_part(rows.clone(), racer)).collect();
    // The readers end only if the writer does not fail, so stop at the first failure.
    while let Some(verdict) = tasks.join_next().await {
        verdict??;
    }
    Ok(())
}

pub(super) async fn abandoned_commits_are_atomic(rows: Rows) -> Verdict {
    for polls in 1..ROUNDS {
        let keys: Vec<Bytes> = (0..8).map(|n| rows.key(format!("{polls}/{n}"))).collect();
        let fence = rows.key(format!("{polls}/fence"));
        let mut commit = Box::pin(rows.commit(1, |batch| {
            batch.check(fence.clone(), None);
            keys.iter().fold(batch, |batch, key| batch.put(key.clone(), "v"))
        }));
        for _ in 0..polls {
            if commit.as_mut().now_or_never().transpose()?.is_some() {
                break;
            }
            yield_now().await;
        }
        drop(commit);
        // Once the fence is up, the batch has been applied or never will be.
        rows.commit(2, |batch| batch.put(fence.clone(), "v")).await?;
        let written = rows.storage.scan(&keys[0], &fence, usize::MAX).await?.len();
        require(
            [0, keys.len()].contains(&written),
            format_args!("{written} of 8 rows were written"),
        )?;
    }
    Ok(())
}
