//! The bootstrap coordinator grain: its phases, its exclusion and its crashes.

use grainery_sim::Point;

use crate::support::*;

#[sim::test(seeds = 2)]
async fn a_bootstrap_passes_through_its_phases_and_stores_each(sim: Sim) -> Outcome {
    let (sites, _) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..200).await?;
    let (b, replicator, coordinator) =
        (sites.cluster("b"), sites.replicator("b"), grains::coordinator(T));
    assert_eq!(replicator.bootstrap_status(T).await?, BootstrapStatus::default());

    replicator.bootstrap(T, "a").await?;
    let mut phases = vec![replicator.phase(T).await?];
    while phases.last().unwrap().is_running() {
        // The site loses power just as each write of the coordinator becomes durable.
        let write = b.hold(&coordinator, Point::AfterWrite);
        write.reached().await;
        b.restart_all().await?;
        drop(write);
        phases.push(replicator.phase(T).await?);
    }
    phases.dedup();
    let expected = "[RequestingSnapshot, ApplyingSnapshot, IncrementalHandoff, LiveIncremental]";
    assert_eq!(format!("{phases:?}"), expected);
    assert_eq!(contents(&sites.t("b")).await?, contents(&sites.t("a")).await?);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn status_gives_the_source_while_it_runs_and_the_cause_for_good(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    let status = sites.replicator("b").bootstrap_status(T).await?;
    assert_eq!((status.phase, status.source.as_deref()), (Phase::ApplyingSnapshot, Some("a")));
    let Progress { rows, bytes, expected_rows, expected_bytes } = status.progress;
    assert!(0 < rows && rows < expected_rows && 0 < bytes && bytes < expected_bytes, "{status:?}");
    assert!(!sites.status("b").await?.is_converged());

    tap.allow_all_chunks();
    sim.advance(SECOND).await;
    assert_eq!(sites.t("a").stats().await?.exports, 0, "the export is released");
    sites.cluster("b").deactivate_all().await;
    let status = sites.replicator("b").bootstrap_status(T).await?;
    assert_eq!(
        (status.phase, status.source, status.progress.rows),
        (Phase::LiveIncremental, None, 200)
    );
    assert_eq!(status.cause.unwrap().to_string(), "an operator asked for a snapshot of site `a`");

    // One metadata call, then one stream with the same arguments, both for the stored source.
    let ([(_, opened)], [streamed]) = (&tap.opens()[..], &tap.streams()[..]) else { panic!() };
    assert_eq!(*opened, SnapshotRequest::whole(Route::new(T, "b", "a")));
    assert_eq!((&streamed.snapshot, streamed.cursor.len()), (opened, 0));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_finished_coordinator_goes_to_sleep(sim: Sim) -> Outcome {
    let sites = pair(&sim).start().await?;
    sites.seed("b", "a").await?;
    sim.advance(30 * MINUTE).await;
    assert_eq!(sites.cluster("b").silo_of(grains::coordinator(T)), None);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn one_bootstrap_runs_at_a_time_across_the_cluster(sim: Sim) -> Outcome {
    let sites = trio(&sim, small(Mode::Lww)).silos(3);
    let (sites, tap) = mid_drain(&sim, sites).await?;
    let b = sites.cluster("b");
    for silo in b.silos() {
        let replicator = Replicator::new(&b.on(silo))?;
        replicator.bootstrap(T, "a").await?;
        assert_eq!(replicator.bootstrap(T, "c").await, Err(ReplicationError::Conflict("a".into())));
    }
    tap.allow_all_chunks();
    sites.replicator("b").wait_for_bootstrap(T).await?;
    assert_eq!(tap.opens().len(), 1);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn different_trees_bootstrap_side_by_side(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim).tree("other", small(Mode::Lww))).await?;
    load(&sites.tree("a", "other"), 0..50).await?;
    let replicator = sites.replicator("b");
    replicator.bootstrap("other", "a").await?;
    sim.advance(SECOND).await;
    assert_eq!(tap.streams().len(), 2);
    tap.allow_all_chunks();
    let (t, other) = (replicator.wait_for_bootstrap(T), replicator.wait_for_bootstrap("other"));
    let (t, other) = tokio::try_join!(t, other)?;
    assert_eq!((t.progress.rows, other.progress.rows), (200, 50));
    Ok(())
}

#[sim::test(seeds = 8)]
async fn the_reminder_resumes_a_drain_on_another_silo_from_its_cursor(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim).silos(3)).await?;
    let (b, coordinator) = (sites.cluster("b"), grains::coordinator(T));
    let staged = sites.replicator("b").bootstrap_status(T).await?.progress.rows;
    let victim = b.silo_of(&coordinator).unwrap();
    b.kill(victim);
    tap.allow_all_chunks();

    // Nothing calls the coordinator in this time.
    sim.advance(MINUTE + 10 * SECOND).await;
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    assert_ne!(b.silo_of(&coordinator), Some(victim));
    assert_eq!(sites.replicator("b").bootstrap_status(T).await?.resumed_at_row, Some(staged));
    let resumed = tap.streams().pop().unwrap();
    assert!(tap.opens().len() == 1 && !resumed.cursor.is_empty());
    assert_eq!(resumed.snapshot, SnapshotRequest::whole(Route::new(T, "b", "a")));

    // A fresh start begins with an empty cursor.
    assert_eq!(sites.seed("b", "a").await?.resumed_at_row, None);
    assert!(tap.streams().pop().unwrap().cursor.is_empty());
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_drain_resumes_after_its_source_loses_power(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    sites.cluster("a").power_cut();
    tap.allow_all_chunks();
    sim.advance(SECOND).await;
    sites.cluster("a").restart_all().await?;
    let status = sites.replicator("b").wait_for_bootstrap(T).await?;
    assert!(status.resumed_at_row.is_some() && tap.opens().len() == 1, "{status:?}");
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_drain_starts_over_when_its_export_is_gone(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    sites.t("a").replica().close_export(tap.streams()[0].export).await?;
    sites.t("a").delete(key(0)).await?;
    tap.allow_all_chunks();
    sites.replicator("b").wait_for_bootstrap(T).await?;
    assert_eq!((tap.opens().len(), contents(&sites.t("b")).await?.len()), (2, 199));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_failure_is_stored_changes_nothing_and_can_be_followed_by_a_new_start(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim)).await?;
    let fault = ReplicationError::Other("out of cheese".into());
    let given = fault.clone();
    tap.on_call(move |_| Err(given.clone()));
    tap.allow_all_chunks();
    assert_eq!(sites.replicator("b").wait_for_bootstrap(T).await, Err(fault.clone()));

    sites.cluster("b").restart_all().await?;
    sim.advance(5 * MINUTE).await;
    let status = sites.replicator("b").bootstrap_status(T).await?;
    assert_eq!(
        (status.phase, status.source, status.last_error),
        (Phase::Failed, None, Some(fault))
    );
    assert_eq!((status.retries, tap.streams().len()), (0, 1));
    assert_eq!(contents(&sites.t("b")).await?, []);
    assert!(sites.t("b").replica().staged().await?.is_none());

    tap.on_call(|_| Ok(()));
    assert_eq!(sites.seed("b", "a").await?.last_error, None);
    assert_eq!((tap.opens().len(), contents(&sites.t("b")).await?.len()), (2, 200));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn a_handoff_that_has_begun_outlasts_any_number_of_faults(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| options.bootstrap_transient_retry.max_attempts = 1);
    let (sites, tap) = mid_drain(&sim, sites).await?;
    let b = sites.cluster("b");
    let entering = b.hold(grains::coordinator(T), Point::AfterWrite);
    tap.allow_all_chunks();
    entering.reached().await;
    b.disk().of_kind("tree.wal").fail_writes(1.0);
    drop(entering);
    sim.advance(5 * MINUTE).await;
    assert_eq!(sites.replicator("b").phase(T).await?, Phase::IncrementalHandoff);

    b.disk().heal();
    sites.replicator("b").wait_for_bootstrap(T).await?;
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    Ok(())
}

#[sim::test(seeds = 8)]
async fn a_duplicate_coordinator_does_no_harm(sim: Sim) -> Outcome {
    let (sites, tap) = mid_drain(&sim, pair(&sim).silos(2)).await?;
    let (b, coordinator) = (sites.cluster("b"), grains::coordinator(T));
    let other = b.silos().into_iter().find(|silo| Some(*silo) != b.silo_of(&coordinator));
    b.duplicate(&coordinator, other.unwrap()).await?;
    tap.open();
    assert_eq!(sites.agree().await?.len(), 200);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn falling_off_the_log_starts_a_bootstrap_once(sim: Sim) -> Outcome {
    let tap = Tap::default();
    let sites = linked(&sim, ["a", "b"], forgetful(Mode::Lww));
    let sites = sites.configure_with_link(tap.everywhere()).start().await?;
    load(&sites.t("a"), 0..5).await?;
    sites.agree().await?;
    sites.cut(&sim, "a", "b");
    load(&sites.t("a"), 5..10).await?;
    outrun_log(&sites.t("a")).await?;
    sim.heal();
    sites.agree().await?;
    sim.advance(5 * MINUTE).await;
    let status = sites.replicator("b").bootstrap_status(T).await?;
    assert_eq!(status.cause.unwrap().to_string(), "this site fell off the log of site `a`");
    assert_eq!((status.phase, tap.opens().len()), (Phase::LiveIncremental, 1));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn an_empty_site_takes_a_snapshot_of_a_large_tree_and_the_log_of_a_small_one(
    sim: Sim,
) -> Outcome {
    let sites = pair(&sim).tree("large", small(Mode::Lww));
    let (sites, tap) = unshipped(sites.options(|options| options.seed_threshold = 50)).await?;
    load(&sites.t("a"), 0..50).await?;
    load(&sites.tree("a", "large"), 0..51).await?;
    tap.open();
    sites.agree().await?;
    let replicator = sites.replicator("b");
    assert_eq!(replicator.phase(T).await?, Phase::Idle);
    assert_eq!(replicator.bootstrap_status("large").await?.cause.unwrap().reason, Reason::NewSite);
    assert_eq!(tap.take_sizes(), [50]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn without_automatic_bootstraps_status_asks_for_a_reseed(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], forgetful(Mode::Lww));
    let (sites, tap) = unshipped(sites.options(|options| options.auto_bootstrap = false)).await?;
    load(&sites.t("a"), 0..5).await?;
    outrun_log(&sites.t("a")).await?;
    tap.open();
    sim.advance(MINUTE).await;
    let problem = sites.peer("a", "b").await?.problem;
    assert_eq!(
        (problem, tap.opens().len()),
        (Some(ReplicationError::Refused(Refusal::FellOff)), 0)
    );
    sites.seed("b", "a").await?;
    Ok(sites.converge(3 * SECOND).await?)
}

#[sim::test(seeds = 2)]
async fn a_failed_automatic_bootstrap_keeps_the_tree_closed_rests_and_tries_again(
    sim: Sim,
) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim).options(|options| options.seed_threshold = 1)).await?;
    load(&sites.t("a"), 0..5).await?;
    tap.open();
    tap.on_call(|_| Err(ReplicationError::Other("out of cheese".into())));
    sim.advance(3 * MINUTE).await;
    let opens = tap.opens();
    assert!(
        opens.len() > 2 && opens.is_sorted_by(|before, after| after.0 - before.0 >= 30 * SECOND)
    );
    assert_eq!(sites.t("b").get(key(0)).await, Err(TreeError::Bootstrapping));
    tap.open();
    assert_eq!(sites.agree().await?.len(), 5);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn both_sides_must_have_enrolled_the_tree(sim: Sim) -> Outcome {
    let sites = pair(&sim).configure(|site, builder| builder.enrol(&format!("only-{site}")));
    let sites = sites.start().await?;
    let replicator = sites.replicator("b");
    let refusal = |site: &str, tree: &str| ReplicationError::NotEnrolled {
        site: site.into(),
        tree: tree.into(),
    };
    for tree in ["only-a", "only-b"] {
        load(&sites.tree("a", tree), 0..5).await?;
    }
    assert_eq!(replicator.bootstrap("only-a", "a").await, Err(refusal("b", "only-a")));
    replicator.bootstrap("only-b", "a").await?;
    assert_eq!(replicator.wait_for_bootstrap("only-b").await, Err(refusal("a", "only-b")));
    let pushing = sites.replicator("a").status("only-a").await?.peers.remove(0);
    assert_eq!(pushing.problem, Some(refusal("b", "only-a")));
    for tree in ["only-a", "only-b"] {
        assert!(sites.tree("b", tree).stats().await?.vector.is_empty(), "nothing is pinned");
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_phase_timer_restarts_work_that_could_not_even_fail(sim: Sim) -> Outcome {
    let sites = pair(&sim).options(|options| {
        (options.keepalive, options.bootstrap_transient_retry.max_attempts) = (HOUR, 1);
    });
    let (sites, tap) = mid_drain(&sim, sites).await?;
    let b = sites.cluster("b");
    b.disk().under("tree/").fail_writes(1.0);
    tap.allow_all_chunks();
    sim.advance(75 * SECOND).await;
    b.disk().heal();
    sim.advance(5 * SECOND).await;
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    assert_eq!(b.activations(grains::coordinator(T)), 1);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_bootstrap_that_an_outage_failed_starts_again_once_its_source_is_back(
    sim: Sim,
) -> Outcome {
    let (sites, tap) =
        mid_drain(&sim, pair(&sim).options(|options| options.seed_threshold = 1)).await?;
    sites.cluster("a").power_cut();
    tap.open();
    assert!(sites.replicator("b").wait_for_bootstrap(T).await.unwrap_err().is_transient());
    sites.cluster("a").restart_all().await?;
    sites.status("a").await?;
    sim.advance(2 * SECOND).await;
    assert_eq!(contents(&sites.t("b")).await?.len(), 200);
    Ok(())
}
