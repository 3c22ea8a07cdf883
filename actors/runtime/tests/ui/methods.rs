extern crate grainery_runtime as grainery;

use grainery::Grain;

#[derive(Grain)]
#[grain(name = "mutablereentrant", key = ())]
struct MutableReentrant;

#[grainery::methods]
impl MutableReentrant {
    #[reentrant]
    pub async fn peek(&mut self) {}
}

#[derive(Grain)]
#[grain(name = "borrowing", key = ())]
struct Borrowing;

#[grainery::methods]
impl Borrowing {
    pub fn greet(&self, _name: &str) {}
}

#[derive(Grain)]
#[grain(name = "consuming", key = ())]
struct Consuming;

#[grainery::methods]
impl Consuming {
    pub fn finish(self) {}
}

#[derive(Grain)]
#[grain(name = "genericmethod", key = ())]
struct GenericMethod;

#[grainery::methods]
impl GenericMethod {
    pub fn store<T>(&self, _value: T) {}
}

#[derive(Grain)]
#[grain(name = "private", key = ())]
struct Private;

#[grainery::methods]
impl Private {
    #[one_way]
    fn poke(&self) {}
}

#[derive(Grain)]
#[grain(name = "reserved", key = ())]
struct Reserved;

#[grainery::methods]
impl Reserved {
    pub fn deactivate(&self) {}
}

#[derive(Grain)]
#[grain(name = "curioushook", key = ())]
struct CuriousHook;

#[grainery::methods]
impl CuriousHook {
    #[on_activate]
    fn opened(&mut self, _why: u8) {}
}

#[derive(Grain)]
#[grain(name = "unknownmode", key = ())]
struct UnknownMode;

#[grainery::methods]
impl UnknownMode {
    #[reentrant(always)]
    pub fn peek(&self) {}
}

fn main() {}
