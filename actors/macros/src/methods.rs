//! `#[methods]`: sorts an impl block's methods into calls, hooks and reminders.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Attribute, Error, ImplItem, ImplItemFn, ItemImpl, Meta, Result, ReturnType, Type, Visibility,
    ext::IdentExt, spanned::Spanned,
};

use crate::{call::Call, reference_name};

const MARKERS: [&str; 6] =
    ["reentrant", "offload", "one_way", "reminder", "on_activate", "on_deactivate"];

/// The attributes of ours that a method had.
pub struct Markers(Vec<Attribute>);

impl Markers {
    fn take(method: &mut ImplItemFn) -> Self {
        let is_ours =
            |attribute: &mut Attribute| MARKERS.iter().any(|name| attribute.path().is_ident(name));
        Self(method.attrs.extract_if(.., is_ours).collect())
    }

    pub fn get(&self, name: &str) -> Option<&Meta> {
        self.0.iter().map(|attribute| &attribute.meta).find(|meta| meta.path().is_ident(name))
    }
}

/// The method's attributes of this name. A `cfg` is still there, whether or not it holds, so all
/// that is generated for the method must repeat it.
pub fn attributes(method: &ImplItemFn, name: &str) -> TokenStream {
    let named = method.attrs.iter().filter(|attribute| attribute.path().is_ident(name));
    quote!(#(#named)*)
}

pub fn expand(mut block: ItemImpl) -> TokenStream {
    let markers: Vec<_> = methods_mut(&mut block).map(Markers::take).collect();
    // After an error the block still stands, with an empty impl, so that no other errors follow.
    let generated = generate(&block, markers).unwrap_or_else(|error| {
        let (grain, error) = (&block.self_ty, error.into_compile_error());
        quote! {
            #error
            impl ::grainery::Methods for #grain {
                fn handler(_: &str) -> ::core::option::Option<::grainery::Handler> { None }
            }
        }
    });
    quote!(#block #generated)
}

fn methods_mut(block: &mut ItemImpl) -> impl Iterator<Item = &mut ImplItemFn> {
    block.items.iter_mut().filter_map(|item| match item {
        ImplItem::Fn(method) => Some(method),
        _ => None,
    })
}

fn generate(block: &ItemImpl, markers: Vec<Markers>) -> Result<TokenStream> {
    let grain = &*block.self_ty;
    let (Type::Path(path), None) = (grain, &block.trait_) else {
        return Err(Error::new_spanned(grain, "`#[methods]` goes on the grain's own `impl` block"));
    };
    let mut reference = path.path.clone();
    if let Some(last) = reference.segments.last_mut() {
        last.ident = reference_name(&last.ident);
    }

    let (mut calls, mut hooks, mut reminders) = (Vec::new(), Vec::new(), Vec::new());
    for (method, markers) in methods_mut(&mut block.clone()).zip(markers) {
        let is_special =
            ["on_activate", "on_deactivate", "reminder"].map(|name| markers.get(name).is_some());
        if is_special.contains(&true) && markers.0.len() > 1 {
            return Err(Error::new_spanned(
                &markers.0[1],
                "a hook or reminder takes no other marker",
            ));
        }
        match is_special {
            [true, ..] => hooks.push(hook(method, quote!(on_activate), None)?),
            [_, true, _] => {
                let reason = quote!(argument: ::grainery::DeactivationReason);
                hooks.push(hook(method, quote!(on_deactivate), Some(reason))?);
            }
            [.., true] => {
                let (cfg, name) = (attributes(method, "cfg"), method.sig.ident.unraw().to_string());
                reminders.push((quote!(#cfg #name), invoke(method, 1)?));
            }
            _ if method.sig.receiver().is_some()
                && !matches!(method.vis, Visibility::Inherited) =>
            {
                calls.push(Call::parse(method, &markers, calls.len())?);
            }
            _ if markers.0.is_empty() => {}
            _ => {
                let help =
                    "only a `pub` method with a `self` receiver can be called through a reference";
                return Err(Error::new_spanned(&method.sig.ident, help));
            }
        }
    }

    let (reminder_names, reminder_calls): (Vec<_>, Vec<_>) = reminders.into_iter().unzip();
    let on_reminder = (!reminder_names.is_empty()).then(|| {
        quote! {
            async fn on_reminder(&mut self, method: &str, argument: ::grainery::Tick) -> ::grainery::Result<()> {
                let _ = &argument;
                match method {
                    #(#reminder_names => #reminder_calls,)*
                    _ => ::core::result::Result::Ok(()),
                }
            }
        }
    });
    let definitions = calls.iter().map(|call| call.definition(grain));
    let stubs = calls.iter().map(Call::stub);
    let arms = calls.iter().map(Call::handler_arm);
    Ok(quote! {
        const _: () = {
            #(#definitions)*

            // A grain need not be called through every method in every build.
            #[allow(dead_code, clippy::too_many_arguments)]
            impl #reference {
                #(#stubs)*
            }

            impl ::grainery::Methods for #grain {
                const REMINDERS: &'static [&'static str] = &[#(#reminder_names),*];

                fn handler(method: &str) -> ::core::option::Option<::grainery::Handler> {
                    match method {
                        #(#arms)*
                        _ => ::core::option::Option::None,
                    }
                }

                #(#hooks)*
                #on_reminder
            }
        };
    })
}

fn hook(
    method: &ImplItemFn,
    name: TokenStream,
    parameter: Option<TokenStream>,
) -> Result<TokenStream> {
    let call = invoke(method, usize::from(parameter.is_some()))?;
    let used = parameter.as_ref().map(|_| quote!(let _ = &argument;));
    let cfg = attributes(method, "cfg");
    Ok(quote!(#cfg async fn #name(&mut self, #parameter) -> ::grainery::Result<()> { #used #call }))
}

/// Calls a hook or reminder, which may leave out its `argument`, its `async` and its result.
fn invoke(method: &ImplItemFn, most_arguments: usize) -> Result<TokenStream> {
    let signature = &method.sig;
    if signature.receiver().is_none() || signature.inputs.len() > 1 + most_arguments {
        let help = match most_arguments {
            0 => "this hook takes `&mut self` and nothing else",
            _ => "this takes `&mut self` and at most one argument: the reason or the tick",
        };
        return Err(Error::new_spanned(&signature.ident, help));
    }
    let name = &signature.ident;
    let argument = (signature.inputs.len() > 1).then(|| quote!(argument));
    let wait = signature.asyncness.map(|_| quote!(.await));
    let call = quote!(Self::#name(self, #argument) #wait);
    Ok(match &signature.output {
        ReturnType::Default => quote!({ #call; ::core::result::Result::Ok(()) }),
        ReturnType::Type(_, returned) => quote_spanned!(returned.span()=> #call),
    })
}
