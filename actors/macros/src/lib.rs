//! The macros of Grainery. They are only syntax: each writes an impl of a public trait.

mod call;
mod derive;
mod methods;
mod sim_test;

use proc_macro::TokenStream;
use quote::format_ident;
use syn::{Error, Ident, Type, parse_macro_input};

/// Makes a struct a grain, and declares its reference type: `CounterRef` for `Counter`.
///
/// `#[grain(name = "counter", key = String)]` gives the stored name and the key's type. Add
/// `options = path`, a `fn(&mut GrainOptions)`, to change the type's defaults.
///
/// | Field | Is filled with |
/// |---|---|
/// | `Persistent<T>` | Its stored value. `#[state(name = "…", provider = "…", version = 2, migrate = path)]` may precede it; each part is optional |
/// | `Context<Self>` | The activation's context |
/// | Marked `#[inject]` | The silo's service of that type |
/// | Any other | Its `Default` |
#[proc_macro_derive(Grain, attributes(grain, state, inject))]
pub fn derive_grain(input: TokenStream) -> TokenStream {
    derive::expand(&parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

/// Makes the methods of a grain's `impl` block callable through its reference.
///
/// Each method that has a `self` receiver and is not private is a call. It may be `async`, takes
/// owned arguments, and returns a value, a `Result` (or an alias whose name ends so), a
/// `Deferred` or a `Streaming`.
///
/// | Marker | Meaning |
/// |---|---|
/// | `#[reentrant]` | Takes `&self`, and overlaps other reentrant turns |
/// | `#[reentrant(chain)]` | Takes `&self`, and admits reentrant calls from its own call chain only |
/// | `#[offload]` | Never starts on the caller's thread |
/// | `#[one_way]` | The caller does not wait for it |
/// | `#[reminder]` | Serves the reminders of its name, and may take a `Tick` |
/// | `#[on_activate]` | Runs before the first call |
/// | `#[on_deactivate]` | Runs after the last call, and may take a `DeactivationReason` |
#[proc_macro_attribute]
pub fn methods(arguments: TokenStream, block: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    methods::expand(parse_macro_input!(block)).into()
}

/// Makes `async fn name(sim: Sim)` a test that runs once for each of several seeds.
///
/// `seeds = N` sets how many, which is otherwise 8. `real_time` runs it once instead, on the real
/// clock and sled. `GRAINERY_SEED=17` replays one seed, and `GRAINERY_SEEDS=1000` or
/// `GRAINERY_SEEDS=5..90` chooses others.
#[proc_macro_attribute]
pub fn sim_test(arguments: TokenStream, test: TokenStream) -> TokenStream {
    sim_test::expand(arguments.into(), test.into()).unwrap_or_else(Error::into_compile_error).into()
}

fn reference_name(grain: &Ident) -> Ident {
    format_ident!("{grain}Ref")
}

/// The last part of a type's path, without its parameters.
fn type_name(ty: &Type) -> Option<String> {
    match ty {
        Type::Path(path) => Some(path.path.segments.last()?.ident.to_string()),
        Type::Group(group) => type_name(&group.elem),
        _ => None,
    }
}
