extern crate grainery_runtime as grainery;

use grainery::Grain;

#[derive(Grain)]
struct Nameless;

#[derive(Grain)]
#[grain(name = "a/b", key = String)]
struct BadName;

#[derive(Grain)]
#[grain(name = "typo", keys = String)]
struct Typo;

#[derive(Grain)]
#[grain(name = "choice", key = String)]
enum Choice {}

#[derive(Grain)]
#[grain(name = "generic", key = String)]
struct Generic<T>(T);

#[derive(Grain)]
#[grain(name = "twice", key = String)]
struct Twice {
    count: grainery::Persistent<u64>,
    #[state(name = "count")]
    other: grainery::Persistent<u64>,
}

#[derive(Grain)]
#[grain(name = "unnamed", key = String)]
struct Unnamed(grainery::Persistent<u64>);

fn main() {}
