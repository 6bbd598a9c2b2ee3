# A case has `prompt_tokens` of Python to continue, or an agent's `turns`: all, or those under a schema.
# It skips the loads over `most_users`, whose prompts the KV cache would not hold.
filtered:
  about: 32 tokens of Python to continue, at temperature 0.7, top-p 0.8 and top-k 20
  prompt_tokens: 32
  sampling: {temperature: 0.7, top_p: 0.8, top_k: 20}
unfiltered:
  about: 32 tokens of Python to continue, at temperature 1
  prompt_tokens: 32
  sampling: &unfiltered {temperature: 1, top_p: 1, top_k: 0}  # over the model's own defaults
records:
  about: 32 tokens of Python, answered with a list of small objects under a JSON schema, at temperature 1
  takes_own_prompts: false
  sampling:
    <<: *unfiltered
    structured_outputs:
      json:
        type: array
        minItems: 8
        items:
          type: object
          additionalProperties: false
          required: [name, kind, count]
          properties:
            name: {type: string, maxLength: 12}
            kind: {enum: [file, folder, link]}
            count: {type: integer, minimum: 0, maximum: 999}
brief:
  about: 400 tokens of Python to continue for 96 tokens, at temperature 1
  prompt_tokens: 400
  takes_own_prompts: false
  sampling: {<<: *unfiltered, max_tokens: 96}
  most_users: 64
long:
  about: 2,000 tokens of Python to continue, at temperature 1
  prompt_tokens: 2000
  takes_own_prompts: false
  sampling: *unfiltered
  most_users: 32
agent:
  about: the turns of a scripted agent's conversations, at temperature 1
  turns: all
  sampling: *unfiltered
  most_users: 64
schema:
  about: the agent's turns whose answer must follow a JSON schema, at temperature 1
  turns: schema
  sampling: *unfiltered
  most_users: 64
