//! `#[derive(Grain)]`: the type's identity, how its fields are filled, and its reference type.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Data, DeriveInput, Error, Expr, Field, LitInt, LitStr, Result, Type, ext::IdentExt,
    spanned::Spanned,
};

use crate::{reference_name, type_name};

pub fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let DeriveInput { ident, vis, generics, data, .. } = input;
    let Data::Struct(data) = data else {
        return Err(Error::new(ident.span(), "a grain must be a struct"));
    };
    if !generics.params.is_empty() {
        return Err(Error::new_spanned(
            generics,
            "a grain cannot be generic: its name stands for one type",
        ));
    }
    let Identity { name, key, options } = Identity::parse(input)?;
    let options = options.map(
        |options| quote!(fn options(options: &mut ::grainery::GrainOptions) { #options(options) }),
    );
    let mut states = Vec::new();
    let values =
        data.fields.iter().map(|field| value(field, &mut states)).collect::<Result<Vec<_>>>()?;
    let members = data.fields.members();
    let reference = reference_name(ident);
    let doc = format!("Calls a `{ident}` grain.");

    Ok(quote! {
        #[doc = #doc]
        #[derive(Clone, Debug)]
        #vis struct #reference(::grainery::GrainRef<#ident>);

        impl ::core::convert::From<::grainery::GrainRef<#ident>> for #reference {
            fn from(grain: ::grainery::GrainRef<#ident>) -> Self {
                Self(grain)
            }
        }

        impl ::core::ops::Deref for #reference {
            type Target = ::grainery::GrainRef<#ident>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl ::grainery::Grain for #ident {
            const NAME: &'static str = #name;
            type Key = #key;
            type Ref = #reference;

            #options

            async fn create(context: ::grainery::Context<Self>) -> ::grainery::Result<Self> {
                let _ = &context;
                ::core::result::Result::Ok(Self { #(#members: #values),* })
            }
        }
    })
}

struct Identity {
    name: LitStr,
    key: Type,
    options: Option<Expr>,
}

impl Identity {
    fn parse(input: &DeriveInput) -> Result<Self> {
        let (mut name, mut key, mut options) = (None::<LitStr>, None, None);
        for attribute in input.attrs.iter().filter(|attribute| attribute.path().is_ident("grain")) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.require_ident()?.to_string().as_str() {
                    "name" => name = Some(meta.value()?.parse()?),
                    "key" => key = Some(meta.value()?.parse()?),
                    "options" => options = Some(meta.value()?.parse()?),
                    _ => return Err(meta.error("expected `name`, `key` or `options`")),
                }
                Ok(())
            })?;
        }
        let (Some(name), Some(key)) = (name, key) else {
            let help = "a grain needs `#[grain(name = \"...\", key = String)]`; \
                        the name is its stored identity";
            return Err(Error::new(input.ident.span(), help));
        };
        let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
        if name.value().is_empty() || !name.value().chars().all(is_plain) {
            return Err(Error::new(
                name.span(),
                "a grain's name is letters, digits, `-`, `_` and `.`",
            ));
        }
        Ok(Self { name, key, options })
    }
}

/// The expression that fills a field. `states` collects the names of the states so far.
fn value(field: &Field, states: &mut Vec<String>) -> Result<TokenStream> {
    let has = |name| field.attrs.iter().any(|attribute| attribute.path().is_ident(name));
    let kind = type_name(&field.ty).unwrap_or_default();
    Ok(if has("inject") {
        quote!(context.service()?)
    } else if has("state") || kind == "Persistent" {
        state(field, states)?
    } else if kind == "Context" {
        quote!(::core::clone::Clone::clone(&context))
    } else {
        quote_spanned!(field.ty.span()=> ::core::default::Default::default())
    })
}

fn state(field: &Field, states: &mut Vec<String>) -> Result<TokenStream> {
    let mut name = field.ident.as_ref().map(|ident| ident.unraw().to_string());
    let mut settings = Vec::new();
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("state")) {
        attribute.parse_nested_meta(|meta| {
            match meta.path.require_ident()?.to_string().as_str() {
                "name" => name = Some(meta.value()?.parse::<LitStr>()?.value()),
                "provider" => {
                    let provider: LitStr = meta.value()?.parse()?;
                    settings.push(quote!(provider: #provider));
                }
                "version" => {
                    let version: LitInt = meta.value()?.parse()?;
                    settings.push(quote!(version: #version));
                }
                "migrate" => {
                    let migrate: Expr = meta.value()?.parse()?;
                    settings.push(quote!(migrate: ::core::option::Option::Some(#migrate)));
                }
                _ => return Err(meta.error("expected `name`, `provider`, `version` or `migrate`")),
            }
            Ok(())
        })?;
    }
    let name = name
        .ok_or_else(|| Error::new_spanned(field, "this state needs `#[state(name = \"...\")]`"))?;
    if states.contains(&name) {
        return Err(Error::new_spanned(field, format!("two states are named `{name}`")));
    }
    states.push(name.clone());
    let options = quote!(::grainery::StateOptions { #(#settings,)* ..::grainery::StateOptions::named(#name) });
    Ok(quote!(::grainery::Persistent::load(&context, #options).await?))
}
