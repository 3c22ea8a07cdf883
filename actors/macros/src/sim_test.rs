//! `#[sim::test]`: turns an async function of a `Sim` into a plain test.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, FnArg, ItemFn, LitInt, Result, parse::Parser};

const DEFAULT_SEEDS: u64 = 8;

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let seeds = match parse_seeds(arguments)? {
        Some(count) => quote!(::core::option::Option::Some(#count)),
        None => quote!(::core::option::Option::None),
    };
    let ItemFn { attrs, vis, sig, block } = syn::parse2(item)?;
    let sim = match (sig.asyncness, sig.inputs.first(), sig.inputs.len()) {
        (Some(_), Some(FnArg::Typed(argument)), 1) if sig.generics.params.is_empty() => {
            &argument.ty
        }
        _ => {
            let message = "a simulated test has the form `async fn name(sim: Sim)`";
            return Err(Error::new_spanned(&sig, message));
        }
    };
    let name = &sig.ident;
    // Going through the argument's type works under whatever name the simulator was imported.
    Ok(quote! {
        #[::core::prelude::v1::test]
        #(#attrs)*
        #vis fn #name() {
            #sig #block
            <#sim>::run_test(
                ::core::env!("CARGO_PKG_NAME"),
                ::core::concat!(::core::module_path!(), "::", ::core::stringify!(#name)),
                #seeds,
                #name,
            );
        }
    })
}

/// Gives the number of seeds, or `None` for real time.
fn parse_seeds(arguments: TokenStream) -> Result<Option<u64>> {
    let mut choice = None;
    let parser = syn::meta::parser(|meta| {
        let seeds = if meta.path.is_ident("real_time") {
            None
        } else if meta.path.is_ident("seeds") {
            match meta.value()?.parse::<LitInt>()?.base10_parse()? {
                0 => return Err(meta.error("a test needs at least one seed")),
                count => Some(count),
            }
        } else {
            return Err(meta.error("expected `seeds = N` or `real_time`"));
        };
        match choice.replace(seeds) {
            Some(_) => Err(meta.error("give either `seeds = N` or `real_time`, once")),
            None => Ok(()),
        }
    });
    parser.parse2(arguments)?;
    Ok(choice.unwrap_or(Some(DEFAULT_SEEDS)))
}
