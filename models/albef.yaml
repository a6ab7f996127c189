description: placeholder
