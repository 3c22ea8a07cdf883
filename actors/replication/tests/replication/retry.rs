//! A bootstrap's faults and retries.

use std::io;

use grainery_tree::model::Chunk;

use crate::support::*;

fn flaky() -> ReplicationError {
    ReplicationError::Unavailable("flaky".into())
}

/// The gaps between attempts, in whole milliseconds, when every attempt ends with `fault`.
async fn attempts(sites: SitesBuilder, fault: ReplicationError) -> Outcome<Vec<u128>> {
    let (sites, tap) = unshipped(sites).await?;
    let given = fault.clone();
    tap.on_call(move |_| Err(given.clone()));
    assert_eq!(sites.seed("b", "a").await, Err(fault));
    let opens = tap.opens();
    let gaps: Vec<_> = opens.windows(2).map(|pair| (pair[1].0 - pair[0].0).as_millis()).collect();
    assert_eq!(sites.metric("b", "bootstrap_transient_retries_total"), gaps.len() as f64);
    // Storing each retry takes a few milliseconds.
    Ok(gaps.iter().map(|gap| gap / 100 * 100).collect())
}

#[sim::test(seeds = 2)]
async fn transient_faults_back_off_until_the_attempts_run_out(sim: Sim) -> Outcome {
    assert_eq!(attempts(pair(&sim), flaky()).await?, [500, 1000, 2000]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_delay_stops_growing_at_its_limit(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| options.bootstrap_transient_retry.max_attempts = 9);
    assert_eq!(attempts(sites, ReplicationError::Timeout).await?[5..], [16_000, 30_000, 30_000]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn one_attempt_turns_retrying_off(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| options.bootstrap_transient_retry.max_attempts = 1);
    assert_eq!(attempts(sites, flaky()).await?, [0; 0]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn any_other_fault_fails_at_once(sim: Sim) -> Outcome {
    assert_eq!(attempts(pair(&sim), ReplicationError::Unauthenticated("no".into())).await?, [0; 0]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_hosts_classifier_can_widen_the_default(sim: Sim) -> Outcome {
    let wider = |error: &ReplicationError| error.is_transient() || error.to_string() == "busy";
    let sites = pair(&sim).configure(move |_, builder| builder.classifier(wider));
    assert_eq!(attempts(sites, ReplicationError::Other("busy".into())).await?.len(), 3);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn io_errors_and_timeouts_are_transient_even_when_wrapped(_sim: Sim) {
    #[derive(Debug, thiserror::Error)]
    #[error("the request failed")]
    struct Wrapper<E: std::error::Error + 'static>(#[source] E);

    let reset = || io::Error::from(io::ErrorKind::ConnectionReset);
    let elapsed = tokio::time::timeout(MS, std::future::pending::<()>()).await.unwrap_err();
    assert!(ReplicationError::from_transport(&reset()).is_transient());
    assert!(ReplicationError::from_transport(&Wrapper(Wrapper(reset()))).is_transient());
    assert!(ReplicationError::from_transport(&Wrapper(elapsed)).is_transient());
    assert!(
        ReplicationError::from_transport(&Wrapper(ReplicationError::ExportGone)).is_transient()
    );
    assert!(!ReplicationError::from_transport(&Wrapper(std::fmt::Error)).is_transient());
    assert!(!ReplicationError::Cancelled.is_transient());
}

#[sim::test(seeds = 2)]
async fn retries_resume_from_the_cursor_and_progress_renews_them(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..200).await?;
    tap.on_call(|call| if *call == Call::Chunk(1) { Err(flaky()) } else { Ok(()) });
    let status = sites.seed("b", "a").await?;
    assert!(status.retries > 4 && tap.opens().len() == 1, "{status:?}");
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_bootstrap_whose_exports_keep_vanishing_ends(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..200).await?;
    let vanish = |call: &Call| match call {
        Call::Chunk(2) => Err(ReplicationError::ExportGone),
        _ => Ok(()),
    };
    tap.on_call(vanish);
    assert_eq!(sites.seed("b", "a").await, Err(ReplicationError::ExportGone));
    assert_eq!(tap.opens().len(), 4);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_silent_stream_times_out(sim: Sim) -> Outcome {
    let (sites, _) = mid_drain(&sim, pair(&sim)).await?;
    assert_eq!(sites.replicator("b").wait_for_bootstrap(T).await, Err(ReplicationError::Timeout));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_stream_that_ends_early_pins_nothing(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..200).await?;
    tap.on_chunk(|chunk| Chunk::decode(&chunk).unwrap().trailer.is_none().then_some(chunk));
    assert_eq!(sites.seed("b", "a").await, Err(ReplicationError::Incomplete));
    assert!(sites.t("b").stats().await?.vector.is_empty());
    assert_eq!(contents(&sites.t("b")).await?, []);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_damaged_chunk_fails_the_drain_and_pins_nothing(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    tap.on_chunk(|chunk| Some(chunk.slice(..chunk.len() - 1)));
    tap.allow_all_chunks();
    let outcome = sites.replicator("b").wait_for_bootstrap(T).await;
    assert!(matches!(outcome, Err(ReplicationError::Malformed(_))), "{outcome:?}");
    assert!(sites.t("b").stats().await?.vector.is_empty());
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_link_too_slow_for_whole_chunks_is_asked_for_smaller_ones(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| options.snapshot_chunk_bytes = 16_000);
    let (sites, tap) = unshipped(sites).await?;
    load(&sites.t("a"), 0..200).await?;
    tap.on_call(|call| match call {
        Call::Stream(request) if request.chunk_bytes > 2000 => Err(ReplicationError::Timeout),
        _ => Ok(()),
    });
    assert_eq!(sites.seed("b", "a").await?.retries, 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn timeouts_before_any_chunk_is_asked_for_leave_their_size_alone(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    let mut timeouts = 0..3;
    tap.on_call(move |_| timeouts.next().map_or(Ok(()), |_| Err(ReplicationError::Timeout)));
    assert_eq!(sites.seed("b", "a").await?.retries, 3);
    assert_eq!(tap.streams()[0].chunk_bytes, 512);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_panic_in_a_transport_is_a_fault_like_any_other(sim: Sim) -> Outcome {
    sim.allow_panics();
    let (sites, tap) = staged(pair(&sim)).await?;
    load(&sites.t("a"), 0..200).await?;
    for moment in 0..3 {
        let mut calls = 0..;
        tap.on_call(move |_| {
            assert_ne!(calls.next(), Some(moment), "the transport panics on purpose");
            Ok(())
        });
        assert!(sites.seed("b", "a").await.unwrap_err().to_string().contains("panicked"));
        sim.advance(SECOND).await;
    }
    tap.on_push(|_| panic!("the transport panics on purpose"));
    sim.advance(5 * SECOND).await;
    assert!(sites.peer("a", "b").await?.problem.unwrap().to_string().contains("panicked"));
    tap.open();
    assert_eq!(sites.agree().await?.len(), 200);
    Ok(())
}
