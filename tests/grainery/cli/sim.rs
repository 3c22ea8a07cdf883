use super::support::grainery;

#[test]
fn it_prints_the_same_line_for_a_seed_however_it_is_run() {
    let range = grainery(["sim", "--seeds", "3..6"]).exits(0).out;
    let seeds: Vec<_> = range.lines().map(|line| line.split(' ').nth(1).unwrap()).collect();
    assert_eq!(seeds, ["3", "4", "5"]);
    let alone = grainery(["sim", "--seeds", "4", "--threads", "1"]).exits(0).out;
    assert_eq!(alone.lines().next(), range.lines().nth(1));

    let story = grainery(["sim", "--seeds", "4", "--trace"]).exits(0).out;
    assert!(story.contains("chaos fault") && story.ends_with(&alone), "{story}");
}

#[test]
fn a_range_with_no_seeds_is_refused() {
    grainery(["sim", "--seeds", "6..3"]).fails(&["names no seeds", "0..100"]);
}
