//! The operator's re-seed and its rate limit.

use futures::FutureExt;

use crate::support::*;

#[sim::test(seeds = 2)]
async fn routine_requests_are_limited_for_each_tree_and_source(sim: Sim) -> Outcome {
    let unlimited =
        |options: &mut ReplicationOptions| options.operator_reseed_min_interval = Duration::ZERO;
    let sites = trio(&sim, small(Mode::Lww))
        .configure(move |_, builder| builder.enrol_with("free", unlimited));
    let (sites, tap) = unshipped(sites).await?;
    let operator = sites.replicator("b");
    let first = operator.reseed(T, "a").await?;
    assert_eq!(
        first,
        ReseedDecision { triggered: true, last_requested_at: sim.now(), retry_after: None }
    );

    sim.advance(20 * SECOND).await;
    let refusal = ReseedDecision { triggered: false, retry_after: Some(40 * SECOND), ..first };
    assert_eq!(operator.reseed(T, "a").await?, refusal);
    sim.advance(SECOND).await;
    assert_eq!(tap.opens().len(), 1);

    assert!(operator.reseed(T, "c").await?.triggered);
    for _ in 0..2 {
        assert!(operator.reseed("free", "a").await?.triggered);
    }
    sim.advance(40 * SECOND).await;
    assert!(operator.reseed(T, "a").await?.triggered);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_restart_clears_the_limit(sim: Sim) -> Outcome {
    let sites = pair(&sim).start().await?;
    let b = sites.cluster("b");
    for _ in 0..2 {
        assert!(Replicator::new(&b.on(b.silos()[0]))?.reseed(T, "a").await?.triggered);
        b.restart_all().await?;
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn forcing_skips_the_limit_is_logged_and_starts_a_new_interval(sim: Sim) -> Outcome {
    let logs = Logs::capture();
    let (sites, tap) = unshipped(pair(&sim)).await?;
    let operator = sites.replicator("b");
    operator.reseed(T, "a").await?;
    sim.advance(50 * SECOND).await;
    let forced = operator.force_reseed(T, "a").await?;
    assert_eq!((forced.triggered, forced.retry_after), (true, None));
    assert_eq!(logs.count(&["INFO", "FORCE", "tree=\"t\"", "source=\"a\""]), 1);

    sim.advance(20 * SECOND).await;
    let routine = operator.reseed(T, "a").await?;
    assert_eq!(
        (routine.retry_after, routine.last_requested_at),
        (Some(40 * SECOND), forced.last_requested_at)
    );
    assert_eq!(tap.opens().len(), 2);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_conflict_reaches_the_caller_pre_empts_nothing_and_spends_no_interval(
    sim: Sim,
) -> Outcome {
    let logs = Logs::capture();
    let (sites, tap) = mid_drain(&sim, trio(&sim, small(Mode::Lww))).await?;
    let operator = sites.replicator("b");
    let conflict = Err(ReplicationError::Conflict("a".into()));
    assert_eq!(operator.reseed(T, "c").await, conflict);
    assert_eq!(operator.force_reseed(T, "c").await, conflict);
    assert_eq!(logs.count(&["FORCE", "source=\"c\""]), 1);

    tap.allow_all_chunks();
    assert_eq!(operator.wait_for_bootstrap(T).await?.progress.rows, 200);
    assert!(operator.reseed(T, "c").await?.triggered);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn blank_names_and_strangers_are_refused(sim: Sim) -> Outcome {
    let operator = pair(&sim).start().await?.replicator("b");
    for (tree, source) in [("", "a"), (T, ""), (" ", "a"), (T, "\t")] {
        for outcome in
            [operator.reseed(tree, source).await, operator.force_reseed(tree, source).await]
        {
            assert!(matches!(outcome, Err(ReplicationError::Invalid(_))), "{outcome:?}");
        }
    }
    let stranger = ReplicationError::UnknownPeer { site: "b".into(), peer: "z".into() };
    assert_eq!(operator.reseed(T, "z").await, Err(stranger));
    assert_eq!(operator.phase(T).await?, Phase::Idle);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_cancelled_request_spends_no_interval(sim: Sim) -> Outcome {
    let operator = pair(&sim).start().await?.replicator("b");
    drop(operator.reseed(T, "a"));
    sim.advance(SECOND).await;
    assert_eq!(operator.phase(T).await?, Phase::Idle);

    assert!(operator.reseed(T, "a").now_or_never().is_none());
    assert!(operator.reseed(T, "a").await?.triggered);
    Ok(())
}
