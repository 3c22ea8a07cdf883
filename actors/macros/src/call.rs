//! One callable method: its `Method` impl, and its stub on the reference type.

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::{
    Error, FnArg, ImplItemFn, Meta, Pat, Result, ReturnType, Type, Visibility, ext::IdentExt,
    parse_quote,
};

use crate::{
    methods::{Markers, attributes},
    type_name,
};

/// What every reference can do already, through `GrainRef`.
const RESERVED: [&str; 3] = ["deactivate", "location", "move_to"];

pub struct Call {
    name: Ident,
    marker: Ident,
    vis: Visibility,
    docs: TokenStream,
    cfg: TokenStream,
    arguments: Vec<Ident>,
    types: Vec<Type>,
    returned: Type,
    shape: Shape,
    access: Ident,
    mutable: bool,
    is_async: bool,
    suspends: bool,
    inline: bool,
    one_way: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Plain,
    /// A `Result` or a `Deferred`.
    Fallible,
    Stream,
}

impl Call {
    pub fn parse(method: &ImplItemFn, markers: &Markers, index: usize) -> Result<Self> {
        let signature = &method.sig;
        let name = signature.ident.clone();
        if !signature.generics.params.is_empty() {
            return Err(Error::new_spanned(
                &signature.generics,
                "a grain's method cannot be generic",
            ));
        } else if RESERVED.iter().any(|reserved| name == reserved) {
            return Err(Error::new_spanned(&name, format!("every reference has `{name}` already")));
        }
        let Some(receiver) = signature.receiver().filter(|receiver| receiver.reference.is_some())
        else {
            return Err(Error::new_spanned(&name, "a grain's method takes `&self` or `&mut self`"));
        };
        let mutable = receiver.mutability.is_some();
        let access = access(markers.get("reentrant"))?;
        if mutable && access != "Exclusive" {
            let help = "a reentrant method takes `&self`, because other turns run while it waits";
            return Err(Error::new_spanned(receiver, help));
        }

        let (mut arguments, mut types) = (Vec::new(), Vec::new());
        for (position, input) in signature.inputs.iter().enumerate() {
            let FnArg::Typed(input) = input else { continue };
            types.push(owned(&input.ty)?);
            arguments.push(match &*input.pat {
                Pat::Ident(pattern) => pattern.ident.clone(),
                _ => format_ident!("argument{position}"),
            });
        }
        let returned = match &signature.output {
            ReturnType::Default => parse_quote!(()),
            ReturnType::Type(_, returned) => owned(returned)?,
        };
        let shape = match type_name(&returned).as_deref() {
            Some("Streaming") => Shape::Stream,
            Some(name) if name == "Deferred" || name.ends_with("Result") => Shape::Fallible,
            _ => Shape::Plain,
        };
        let one_way = markers.get("one_way").is_some();
        if one_way && shape == Shape::Stream {
            return Err(Error::new_spanned(
                returned,
                "nobody would read a one-way method's stream",
            ));
        }
        Ok(Self {
            name,
            marker: format_ident!("GrainMethod{index}"),
            vis: method.vis.clone(),
            docs: attributes(method, "doc"),
            cfg: attributes(method, "cfg"),
            arguments,
            types,
            returned,
            shape,
            access,
            mutable,
            is_async: signature.asyncness.is_some(),
            suspends: may_suspend(method),
            inline: markers.get("offload").is_none(),
            one_way,
        })
    }

    /// The value and the error that a caller gets.
    fn outcome(&self) -> (TokenStream, TokenStream) {
        let returned = &self.returned;
        match self.shape {
            Shape::Plain => (quote!(#returned), quote!(::grainery::Never)),
            Shape::Fallible => (
                quote!(<#returned as ::grainery::Reply>::Ok),
                quote!(<#returned as ::grainery::Reply>::Err),
            ),
            Shape::Stream => (quote!(#returned), stream_error(returned)),
        }
    }

    pub fn definition(&self, grain: &Type) -> TokenStream {
        let Self { name, marker, cfg, types, access, inline, suspends, .. } = self;
        let wire_name = name.unraw().to_string();
        let arguments: Vec<_> =
            (0..types.len()).map(|index| format_ident!("argument{index}")).collect();
        let receiver = if self.mutable { quote!(turn.exclusive()) } else { quote!(turn.shared()) };
        let mutability = self.mutable.then(|| quote!(mut));
        let wait = self.is_async.then(|| quote!(.await));
        let (mut ok, err) = self.outcome();
        let reply = match self.shape {
            Shape::Plain => {
                quote!(::grainery::Deferred::ready(::core::result::Result::Ok(returned)))
            }
            Shape::Fallible => quote!(::grainery::Reply::into_reply(returned)),
            Shape::Stream => {
                ok = quote!(::grainery::StreamHandle);
                quote!(::grainery::Deferred::ready(returned.open(&turn)))
            }
        };
        quote! {
            #cfg
            struct #marker;

            #cfg
            #[allow(clippy::let_unit_value, clippy::unit_arg)]
            impl ::grainery::Method<#grain> for #marker {
                const NAME: &'static str = #wire_name;
                const ACCESS: ::grainery::Access = ::grainery::Access::#access;
                const INLINE: bool = #inline;
                const SUSPENDS: bool = #suspends;
                type Args = (#(#types,)*);
                type Ok = #ok;
                type Err = #err;

                async fn run(
                    #mutability turn: ::grainery::Turn<'_, #grain>,
                    (#(#arguments,)*): Self::Args,
                ) -> ::grainery::Deferred<Self::Ok, Self::Err> {
                    let returned = <#grain>::#name(#receiver, #(#arguments),*) #wait;
                    #reply
                }
            }
        }
    }

    pub fn stub(&self) -> TokenStream {
        let Self { name, marker, vis, docs, cfg, arguments, types, .. } = self;
        let (ok, err) = self.outcome();
        let future = quote! {
            impl ::core::future::Future<Output = ::grainery::Result<#ok, #err>> + ::core::marker::Send
        };
        let (returned, send) = match self.shape {
            _ if self.one_way => (quote!(::grainery::Result<()>), quote!(tell::<#marker>)),
            Shape::Stream => (future, quote!(stream::<#marker, _, _>)),
            _ => (future, quote!(call::<#marker>)),
        };
        quote! {
            #docs
            #cfg
            #[inline]
            #vis fn #name(&self, #(#arguments: #types),*) -> #returned {
                ::grainery::GrainRef::#send(self, (#(#arguments,)*))
            }
        }
    }

    pub fn handler_arm(&self) -> TokenStream {
        let (name, marker, cfg) = (self.name.unraw().to_string(), &self.marker, &self.cfg);
        quote!(#cfg #name => ::core::option::Option::Some(::grainery::Handler::of::<Self, #marker>()),)
    }
}

/// A macro or an attribute could hide an `await`, so either counts as one.
fn may_suspend(method: &ImplItemFn) -> bool {
    fn may_await(code: TokenStream) -> bool {
        code.into_iter().any(|token| match token {
            TokenTree::Group(group) => may_await(group.stream()),
            TokenTree::Ident(word) => word == "await",
            TokenTree::Punct(mark) => matches!(mark.as_char(), '!' | '#'),
            TokenTree::Literal(_) => false,
        })
    }
    let is_wrapped = method.attrs.iter().any(|attribute| !attribute.path().is_ident("doc"));
    method.sig.asyncness.is_some() && (is_wrapped || may_await(method.block.to_token_stream()))
}

fn access(reentrant: Option<&Meta>) -> Result<Ident> {
    match reentrant {
        None => Ok(format_ident!("Exclusive")),
        Some(Meta::Path(_)) => Ok(format_ident!("Reentrant")),
        Some(Meta::List(list)) if list.tokens.to_string() == "chain" => Ok(format_ident!("Chain")),
        Some(other) => {
            Err(Error::new_spanned(other, "expected `#[reentrant]` or `#[reentrant(chain)]`"))
        }
    }
}

fn owned(ty: &Type) -> Result<Type> {
    match ty {
        Type::Reference(_) | Type::ImplTrait(_) => Err(Error::new_spanned(
            ty,
            "a call can cross silos, so it takes and returns owned, named types, such as `String`",
        )),
        _ => Ok(ty.clone()),
    }
}

/// The `E` of `Streaming<T, E>`.
fn stream_error(stream: &Type) -> TokenStream {
    if let Type::Path(path) = stream
        && let Some(syn::PathArguments::AngleBracketed(generics)) =
            path.path.segments.last().map(|last| &last.arguments)
        && let Some(error) = generics.args.iter().nth(1)
    {
        return quote!(#error);
    }
    quote!(::grainery::Never)
}
