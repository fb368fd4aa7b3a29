-- Store a tenant's policy. See tenants.lua.
local tenant, policy = unpack(ARGV)
set_policy(tenant, policy)
